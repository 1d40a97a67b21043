// An OpenCL layer, which the loader puts between a process and the runtime. It notes allocations and options,
// fails on request, and can make the CPU runtime pose as an Arc B580. Requests are files in LAYER_FOLDER.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <string>

namespace {

cl_icd_dispatch own, next;

std::string path(const char* name) { return std::string(getenv("LAYER_FOLDER")) + "/" + name; }
bool asked(const char* name) { return access(path(name).c_str(), F_OK) == 0; }
bool asked_once(const char* name) { return unlink(path(name).c_str()) == 0; }
void note(const char* name, const std::string& line) { std::ofstream(path(name), std::ios::app) << line << "\n"; }

cl_int answer(const void* value, size_t size, size_t room, void* out, size_t* out_size) {
    if (out != nullptr && room < size) return CL_INVALID_VALUE;
    if (out != nullptr) memcpy(out, value, size);
    if (out_size != nullptr) *out_size = size;
    return CL_SUCCESS;
}

cl_int device_info(cl_device_id device, cl_device_info query, size_t room, void* out, size_t* out_size) {
    const auto number = [&](auto value) { return answer(&value, sizeof value, room, out, out_size); };
    const auto text = [&](std::string value) { return answer(value.c_str(), value.size() + 1, room, out, out_size); };
    switch (asked("pose") ? query : 0) {
        case CL_DEVICE_TYPE: return number(cl_device_type{CL_DEVICE_TYPE_GPU});
        case CL_DEVICE_NAME: return text("Intel(R) Graphics [0xe20b]");
        case CL_DEVICE_ID_INTEL: return number(cl_uint{0xE20B});
        case CL_DEVICE_HOST_UNIFIED_MEMORY: return number(cl_bool{CL_FALSE});
        case CL_DEVICE_GLOBAL_MEM_SIZE:
        case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return number(cl_ulong{11605} << 20);
        case CL_DEVICE_PCI_BUS_INFO_KHR: return number(cl_device_pci_bus_info_khr{0, 0x1A, 0, 0});
        case CL_DEVICE_SUB_GROUP_SIZES_INTEL: return number(std::pair<size_t, size_t>{16, 32});
        case CL_DEVICE_EXTENSIONS:
            return text("cl_intel_subgroups cl_intel_subgroups_short cl_khr_integer_dot_product "
                        "cl_intel_subgroup_matrix_multiply_accumulate");
    }
    return next.clGetDeviceInfo(device, query, room, out, out_size);
}

cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void* host, cl_int* status) {
    if (asked("refuse")) return *status = CL_MEM_OBJECT_ALLOCATION_FAILURE, nullptr;
    note("allocations", std::to_string(size));
    return next.clCreateBuffer(context, flags, size, host, status);
}

cl_program create_program(cl_context context, cl_uint, const char** texts, const size_t* sizes, cl_int* status) {
    std::ifstream file(path("prologue"));
    const std::string source = std::string(std::istreambuf_iterator<char>(file), {}) + std::string(texts[0], sizes[0]);
    const char* text = source.c_str();
    return next.clCreateProgramWithSource(context, 1, &text, nullptr, status);
}

cl_int build(cl_program program, cl_uint count, const cl_device_id* devices, const char* options,
             void (*notify)(cl_program, void*), void* data) {
    note("options", options);
    const std::string for_cpu = strstr(options, "CL3.0") ? "-cl-std=CL3.0 -DON_CPU" : "-cl-std=CL1.2 -DON_CPU";
    return next.clBuildProgram(program, count, devices, asked("pose") ? for_cpu.c_str() : options, notify, data);
}

cl_int finish(cl_command_queue queue) {
    const cl_int status = next.clFinish(queue);
    if (asked_once("hang")) pause();
    return asked_once("lose") ? CL_OUT_OF_RESOURCES : status;
}

}  // namespace

extern "C" cl_int clGetLayerInfo(cl_layer_info query, size_t room, void* out, size_t* out_size) {
    const cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    return query == CL_LAYER_API_VERSION ? answer(&version, sizeof version, room, out, out_size) : CL_INVALID_VALUE;
}

extern "C" cl_int clInitLayer(cl_uint count, const cl_icd_dispatch* target, cl_uint* own_count,
                              const cl_icd_dispatch** dispatch) {
    memcpy(&next, target, std::min(count * sizeof(void*), sizeof next));
    own.clGetDeviceInfo = device_info;
    own.clCreateBuffer = create_buffer;
    own.clCreateProgramWithSource = create_program;
    own.clBuildProgram = build;
    own.clFinish = finish;
    *own_count = sizeof own / sizeof(void*);
    *dispatch = &own;
    return CL_SUCCESS;
}

// Newer loaders ask for these two.
extern "C" cl_int clInitLayerWithProperties(cl_uint count, const cl_icd_dispatch* target, cl_uint* own_count,
                                            const cl_icd_dispatch** dispatch, const void*) {
    return clInitLayer(count, target, own_count, dispatch);
}

extern "C" cl_int clDeinitLayer() { return CL_SUCCESS; }
