#include "pool.h"

#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace vllm {
namespace {

// Long enough to span the Python between two steps.
constexpr std::chrono::microseconds kSpinTime{1000};

std::atomic<int> forks{0};
[[maybe_unused]] const int counting = pthread_atfork(nullptr, nullptr, [] { forks++; });

// Spins until `ready`, or for kPatience, offering the core to others every few microseconds.
template <class Ready>
bool spin(Ready ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 512; i++) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Where threads wait for a condition on atomics: first spinning, then asleep.
class Waiter {
 public:
  template <class Ready>
  void wait(Ready ready) {
    if (spin(ready)) return;
    std::unique_lock lock(mutex_);
    sleepers_++;
    notified_.wait(lock, ready);
    sleepers_--;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    notified_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable notified_;
  std::atomic<int> sleepers_{0};
};

// One thread's tasks. It takes them from the front, and others steal from the back.
struct alignas(128) TaskRange {
  std::atomic<std::uint64_t> bounds{0};

  void assign(std::uint64_t begin, std::uint64_t end) {
    bounds.store(begin << 32 | end, std::memory_order_release);
  }

  // Negative if none is left.
  Size take(bool own) {
    for (std::uint64_t old = bounds;;) {
      const Size begin = old >> 32, end = old & UINT32_MAX;
      if (begin == end) return -1;
      if (bounds.compare_exchange_weak(old, own ? old + (1ull << 32) : old - 1)) {
        return own ? begin : end - 1;
      }
    }
  }
};

void pin([[maybe_unused]] int cpu) {
#if defined(__linux__)
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  pthread_setaffinity_np(pthread_self(), sizeof set, &set);
#endif
}

}  // namespace

struct Pool::Crew {
  explicit Crew(int threads) : ranges(threads) {}

  // A job lasts while any of its tasks is unreported, so whoever holds one may read `call`.
  void work(int thread) {
    Size done = 0;
    for (std::size_t i = 0; i < ranges.size(); i++) {
      TaskRange& range = ranges[(thread + i) % ranges.size()];
      for (Size task; (task = range.take(i == 0)) >= 0; done++) call(body, task, thread);
    }
    if (done && (unfinished -= done) == 0) finished.notify();
  }

  void serve(int thread) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are for the application's threads.
    for (std::uint64_t seen = 0; !stopping;) {
      started.wait([&] { return jobs != seen || stopping; });
      seen = jobs;
      work(thread);
    }
  }

  const int generation = forks;
  std::mutex turn;
  std::vector<std::thread> workers;
  std::vector<TaskRange> ranges;
  Waiter started, finished;
  alignas(128) std::atomic<std::uint64_t> jobs{0};
  std::atomic<bool> stopping{false};
  const void* body = nullptr;
  Trampoline call = nullptr;
  alignas(128) std::atomic<Size> unfinished{0};
};

Pool::Pool(int threads, std::vector<int> cpus) : threads_(threads), cpus_(std::move(cpus)) {
  if (threads < 1 || threads > 4096 || (!cpus_.empty() && Size(cpus_.size()) != threads)) {
    throw std::invalid_argument("A pool takes from 1 to 4096 threads, and a CPU for each or none.");
  }
}

Pool::~Pool() {
  stop();
  delete crew_.load();
}

// The parent's crew is left as it is: its threads are gone, and its locks may be held.
Pool::Crew& Pool::crew() {
  Crew* known = crew_;
  if (known && known->generation == forks) return *known;
  auto fresh = std::make_unique<Crew>(threads_);
  return crew_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void Pool::stop() {
  Crew& crew = this->crew();
  std::lock_guard turn(crew.turn);
  crew.stopping = true;
  crew.started.notify();
  for (std::thread& worker : crew.workers) worker.join();
  crew.workers.clear();
  crew.stopping = false;
}

void Pool::dispatch(Size count, const void* body, Trampoline call) {
  if (count > UINT32_MAX) throw std::length_error("The op is too large to share among threads.");
  Crew& crew = this->crew();
  std::lock_guard turn(crew.turn);
  for (int thread = crew.workers.size() + 1; thread < threads_; thread++) {
    crew.workers.emplace_back([this, &crew, thread] {
      if (!cpus_.empty()) pin(cpus_[thread]);
      crew.serve(thread);
    });
  }
  crew.body = body;
  crew.call = call;
  crew.unfinished = count;
  auto boundary = [&](Size thread) { return (count * thread + threads_ - 1) / threads_; };
  for (int i = 0; i < threads_; i++) crew.ranges[i].assign(boundary(i), boundary(i + 1));
  crew.jobs++;
  crew.started.notify();
  crew.work(0);
  crew.finished.wait([&] { return crew.unfinished == 0; });
}

}  // namespace vllm
