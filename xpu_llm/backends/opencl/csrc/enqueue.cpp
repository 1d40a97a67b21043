// Enqueues a recorded step. It links no OpenCL library: the caller hands over that library's functions.
#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace {

using Handle = void*;
using Transfer = int32_t (*)(Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, const Handle*, Handle*);

// These structures are mirrored in commands.py.
struct Api {
    int32_t (*launch)(Handle, Handle, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t, const Handle*,
                      Handle*);
    Transfer write, read;
    int32_t (*wait)(uint32_t, const Handle*);
    int32_t (*release)(Handle);
    int32_t (*flush)(Handle);
    int32_t (*finish)(Handle);
};

enum Kind : int64_t { kLaunch, kWrite, kRead, kFinish };

struct Command {
    Kind kind;
    Handle object;  // a kernel, or the memory of a transfer
    // It is left out unless `when` is within the range, and unless one of so many `signs` is set.
    const int32_t* when;
    int64_t least, most;
    const int32_t* signs;
    // Its work-groups along the first axis, or its bytes, are (count * times + plus) / over.
    const int32_t* count;
    int64_t times, plus, over;
    size_t items, second, third;
    size_t offset;
    void* host;
};

constexpr int64_t kLaunchesPerEvent = 16;
constexpr int32_t kMostRowsUnwatched = 32;  // such a step is short, and events would slow it

bool is_due(const Command& command) {
    if (command.when == nullptr) return true;
    const int32_t rows = *command.when;
    if (rows < command.least || rows > command.most) return false;
    return command.signs == nullptr || std::any_of(command.signs, command.signs + rows, [](int32_t s) { return s; });
}

// Progress is what the device has finished. Waiting for the event before last keeps its queue fed.
class Watch {
  public:
    Watch(const Api& api, int64_t* progress) : api_(api), progress_(progress) {}
    ~Watch() {
        for (Handle event : events_)
            if (event != nullptr) api_.release(event);
    }

    int32_t add(Handle event) {
        Handle oldest = events_[0];
        events_[0] = events_[1];
        events_[1] = event;
        if (oldest == nullptr) return 0;
        const int32_t status = api_.wait(1, &oldest);
        api_.release(oldest);
        ++*progress_;
        return status;
    }

  private:
    const Api& api_;
    int64_t* progress_;
    Handle events_[2] = {};
};

}  // namespace

// Returns OpenCL's first error, or 0.
extern "C" __attribute__((visibility("default"))) int32_t xl_enqueue(const Api* api, Handle queue,
                                                                     const Command* commands, int64_t count,
                                                                     int64_t* progress) {
    Watch watch(*api, progress);
    int64_t launches = 0;
    for (const Command* command = commands; command < commands + count; ++command) {
        if (!is_due(*command)) continue;
        const size_t size = ((command->count ? *command->count : 0) * command->times + command->plus) / command->over;
        int32_t status = 0;
        if (command->kind == kFinish) {
            status = api->finish(queue);
            ++*progress;
        } else if (size == 0) {
            continue;
        } else if (command->kind == kLaunch) {
            const size_t all[] = {size * command->items, command->second, command->third}, own[] = {command->items, 1, 1};
            const bool is_watched = ++launches % kLaunchesPerEvent == 0 && *command->when > kMostRowsUnwatched;
            Handle event = nullptr;
            status = api->launch(queue, command->object, 3, nullptr, all, own, 0, nullptr, is_watched ? &event : nullptr);
            // A driver may hold work back until it is flushed.
            if (status == 0 && (is_watched || launches == kLaunchesPerEvent)) status = api->flush(queue);
            if (status == 0 && is_watched) status = watch.add(event);
        } else {
            const Transfer transfer = command->kind == kWrite ? api->write : api->read;
            status = transfer(queue, command->object, false, command->offset, size, command->host, 0, nullptr, nullptr);
        }
        if (status != 0) return status;
    }
    return 0;
}
