// The thread pool. The calling thread works too, as thread 0.
//
// Each thread starts on its own run of tasks, which keeps its reads sequential, and then takes
// what the others have left. A job ends when its tasks are done, not when every thread has
// reported, so a thread that lost its core delays at most the one task that it holds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace xl {

// GOMP_parallel: runs a function on so many threads, and waits for all of them.
using Team = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

class Pool {
public:
    // `progress` goes up with each task that thread 0 finishes. That thread waits for the others
    // after every job, so it stops counting if any of them hangs.
    // With `team`, the pool starts no threads and borrows OpenMP's for each job instead. That is for
    // work between torch's ops, whose threads would otherwise spin on the cores that ours need.
    Pool(int threads, int64_t* progress, Team team);
    ~Pool();

    // How long an idle thread spins before it sleeps.
    void spin_for(int64_t microseconds) { generation_.spin_microseconds = microseconds; }

    int size() const { return static_cast<int>(shares_.size()); }

    // Runs body(task, thread) for each task below `tasks`. One caller at a time.
    template <typename Body>
    void run(int64_t tasks, const Body& body) {
        if (tasks <= 1 || size() == 1) {
            for (int64_t task = 0; task < tasks; ++task) {
                body(task, 0);
                advance();
            }
            return;
        }
        body_ = &body;
        invoke_ = [](const void* erased, int64_t task, int thread) {
            (*static_cast<const Body*>(erased))(task, thread);
        };
        distribute(static_cast<uint32_t>(tasks));
    }

private:
    // A counter that threads can wait on: briefly by spinning, then asleep.
    struct alignas(64) Signal {
        void wait_while(uint32_t seen);
        void wake();

        std::atomic<uint32_t> value{0};
        std::atomic<uint32_t> sleepers{0};
        // Longer than the gap between two ops, far shorter than a scheduler's time slice.
        std::atomic<int64_t> spin_microseconds{100};
    };

    // The next task in the low half and the end in the high half: one word, so that a late
    // thread can never claim a task with the bounds of an earlier job.
    struct alignas(64) Share {
        std::atomic<uint64_t> range{0};
    };

    void advance() { *progress_ = *progress_ + 1; }
    void distribute(uint32_t tasks);
    void drain(int thread);
    void serve(int thread);
    void stop();

    volatile int64_t* const progress_;  // another process reads it
    const Team team_;
    std::atomic<int> joined_{0};
    std::vector<Share> shares_;
    std::vector<std::thread> workers_;
    const void* body_ = nullptr;
    void (*invoke_)(const void*, int64_t, int) = nullptr;
    std::atomic<bool> stopping_{false};
    Signal generation_;
    Signal unfinished_;
};

}  // namespace xl
