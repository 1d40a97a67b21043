services:
  xpu-llm:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        XPU_LLM_TORCH: ${XPU_LLM_TORCH:-cpu}
    command: >-
      serve ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct} --device xpu --load-in-low-bit rot4 --host 0.0.0.0
      --allowed-hosts ${ALLOWED_HOSTS:-xpu-llm}
    devices:
      - /dev/dri:/dev/dri
    # This and /dev/dri/by-path are for XPU_LLM_COLLECTIVES=xccl, which hangs or fails without them.
    cap_add:
      - SYS_PTRACE
    ports:
      - 127.0.0.1:8000:8000
    environment:
      - HF_TOKEN
      - XPU_LLM_API_KEY
      - XPU_LLM_COLLECTIVES
    volumes:
      - cache:/cache
      - /dev/dri/by-path:/dev/dri/by-path:ro
    stop_grace_period: 15s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m

volumes:
  cache:
