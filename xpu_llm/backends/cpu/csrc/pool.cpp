#include "pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace xl {
namespace {

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void Pool::Signal::wait_while(uint32_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(spin_microseconds);
    do {
        for (int spin = 0; spin < 64; ++spin) {
            if (value.load(std::memory_order_acquire) != seen) return;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    ++sleepers;
    while (value == seen) syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
    --sleepers;
}

void Pool::Signal::wake() {
    if (sleepers != 0) syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

Pool::Pool(int threads, int64_t* progress, Team team) : progress_(progress), team_(team), shares_(threads) {
    if (team) return;
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    ++generation_.value;
    generation_.wake();
    for (std::thread& worker : workers_) worker.join();
}

void Pool::distribute(uint32_t tasks) {
    unfinished_.value.store(tasks, std::memory_order_relaxed);
    const uint64_t threads = shares_.size();
    for (uint64_t thread = 0; thread < threads; ++thread) {
        const uint64_t begin = tasks * thread / threads, end = tasks * (thread + 1) / threads;
        shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
    }
    if (team_) {
        joined_ = 0;
        const auto join = [](void* pool) { static_cast<Pool*>(pool)->drain(static_cast<Pool*>(pool)->joined_++); };
        return team_(join, this, size(), 0);
    }
    ++generation_.value;
    generation_.wake();
    drain(0);
    while (const uint32_t left = unfinished_.value) unfinished_.wait_while(left);
    advance();  // the others may have taken every task
}

void Pool::drain(int thread) {
    uint32_t finished = 0;
    for (int offset = 0; offset < size(); ++offset) {
        std::atomic<uint64_t>& share = shares_[(thread + offset) % size()].range;
        uint64_t range = share.load(std::memory_order_relaxed);
        while (static_cast<uint32_t>(range) < range >> 32) {
            if (!share.compare_exchange_weak(range, range + 1, std::memory_order_acquire)) continue;
            // Read only after a claim: the job cannot be replaced while a task of it is open.
            invoke_(body_, static_cast<uint32_t>(range), thread);
            if (thread == 0) advance();
            ++finished;
            ++range;
        }
    }
    if (finished != 0 && (unfinished_.value -= finished) == 0) unfinished_.wake();
}

void Pool::serve(int thread) {
    for (uint32_t seen = 0;;) {
        generation_.wait_while(seen);
        seen = generation_.value;
        if (stopping_) return;
        drain(thread);
    }
}

}  // namespace xl
