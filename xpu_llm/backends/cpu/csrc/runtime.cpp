// What surrounds the ops: feature detection, the pool's lifetime, replay, the memory's read speed.
#include <exception>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "layout.h"
#include "pool.h"

using namespace xl;

#if defined(__x86_64__)
// Linux lends the tile registers only to a process that asks.
static bool may_use_tiles() {
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Safe to call on any processor in the portable build only.
XL_EXPORT int64_t xl_supports(const char* instruction_set) {
    const std::string_view name = instruction_set;
#if defined(__x86_64__)
    // The builtin also checks that the kernel saves the wide registers; cpuid alone does not.
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (name == "avx2") return avx2;
    if (name == "avx_vnni") return avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (name == "avx512_vnni") return avx512;
    if (name == "amx") {
        return avx512 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & 1 << 25) && may_use_tiles();
    }
#elif defined(__aarch64__)
    if (name == "neon") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
    return name == "portable";
}

// Null if the system refuses the threads.
XL_EXPORT Pool* xl_pool_create(int64_t threads, int64_t* progress, Team team) {
#if defined(XL_ISA_AMX)
    if (!may_use_tiles()) return nullptr;
#endif
    try {
        return new Pool(static_cast<int>(threads), progress, team);
    } catch (const std::exception&) {
        return nullptr;
    }
}

XL_EXPORT void xl_pool_destroy(Pool* pool) { delete pool; }

XL_EXPORT void xl_pool_spin_for(Pool* pool, int64_t microseconds) { pool->spin_for(microseconds); }

XL_EXPORT void xl_replay(Pool* pool, const Call* calls, int64_t count) {
    for (int64_t i = 0; i < count; ++i) calls[i].op(pool, calls[i].args);
}

// Reads whole MiBs as fast as the pool can. The checksum keeps the compiler from skipping that.
XL_EXPORT int64_t xl_read_memory(Pool* pool, const uint8_t* data, int64_t mebibytes) {
    constexpr int kStreams = 4, kAheadBytes = 512;
    constexpr int64_t kPieceBytes = (1 << 20) / kStreams;
    // Not a power of two apart, which would put the streams into the same cache sets.
    const int64_t stream_bytes = mebibytes * kPieceBytes - 17 * kCacheLine;
    std::atomic<uint32_t> checksum{0};
    pool->run(mebibytes, [&](int64_t task, int) {
        Bits sum{};
        for (int64_t offset = task * kPieceBytes; offset < (task + 1) * kPieceBytes; offset += kCacheLine) {
            XL_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
                const uint8_t* line = data + stream * stream_bytes + offset;
                __builtin_prefetch(line + kAheadBytes, 0, 3);
                XL_UNROLL for (int at = 0; at < kCacheLine; at += sizeof(Bits)) sum += read<Bits>(line + at);
            }
        }
        checksum += sum_lanes(sum);
    });
    return checksum;
}
