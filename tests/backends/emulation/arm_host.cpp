// Runs in qemu-user, and calls the Arm library's ops for tests/support/arm.py.
//
// A request is a name, a count and that many pieces of memory, the first being the op's arguments; then a
// count and that many pointers to set, as (offset in the arguments, piece, offset in the piece). Numbers
// have 8 bytes, and a name or a piece follows its length. The answer is the progress, and the other pieces.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

static int64_t number() {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static std::string bytes() {
    std::string content(number(), 0);
    if (fread(content.data(), 1, content.size(), stdin) != content.size()) exit(1);
    return content;
}

// LIBRARY threads COUNT, or LIBRARY supports NAME.
int main(int, char** words) {
    void* library = dlopen(words[1], RTLD_NOW);
    if (!library) return fputs(dlerror(), stderr), 1;
    if (!strcmp(words[2], "supports")) {
        return printf("%ld", ((int64_t(*)(const char*))dlsym(library, "xl_supports"))(words[3])), 0;
    }
    int64_t progress = 0;
    void* pool = ((void* (*)(int64_t, int64_t*, void*))dlsym(library, "xl_pool_create"))(atoi(words[3]), &progress, nullptr);
    while (true) {
        const std::string name = bytes();
        std::vector<std::string> pieces(number());
        for (std::string& piece : pieces) piece = bytes();
        for (int64_t pointers = number(); pointers > 0; --pointers) {
            const int64_t field = number(), piece = number(), offset = number();
            const char* address = pieces[piece].data() + offset;
            memcpy(pieces[0].data() + field, &address, sizeof address);
        }
        ((void (*)(void*, const void*))dlsym(library, name.c_str()))(pool, pieces[0].data());
        fwrite(&progress, sizeof progress, 1, stdout);
        for (size_t i = 1; i < pieces.size(); ++i) fwrite(pieces[i].data(), 1, pieces[i].size(), stdout);
        fflush(stdout);
    }
}
