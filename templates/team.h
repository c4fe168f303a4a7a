// PyTorch's threads, kept together for many rounds of work.
//
// The leader offers each helper a task, and takes back any that is not started by the time that it is
// free itself. So a helper that has lost its core to another process does not hold up every round.
#pragma once
#include "process.h"

namespace lf {

// The entry points of the OpenMP runtime that PyTorch uses, so that both share one pool.
struct OpenMP {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*thread_number)();

  template <class F> void start(F& body, int threads) const {
    parallel([](void* closure) { (*(F*)closure)(); }, &body, threads, 0);
  }
};

#if defined(__x86_64__)
inline void relax() { __builtin_ia32_pause(); }
inline u64 float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
inline void relax() { asm volatile("isb"); }
inline u64 float_mode() {
  u64 mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
inline void relax() {}
inline u64 float_mode() { return 0; }
inline void set_float_mode(u64) {}
#endif

// Whether helpers have lately saved a thread more time than it spent waiting for them. Where they have
// not, as when cores are shared, it works alone for a while: long enough to make another try cheap.
class Ledger {
  static constexpr i64 most_credit = 40'000'000, longest_rest = 400'000'000, rest_per_loss = 32;
  i64 credit = most_credit, rest_ends = 0;

 public:
  void add(i64 saved) {
    if ((credit = least(credit + saved, most_credit)) >= 0) return;
    rest_ends = nanoseconds() + least(-credit * rest_per_loss, longest_rest), credit = 0;
  }
  bool advises_rest() {
    if (rest_ends && u64(rest_ends - nanoseconds()) > longest_rest) rest_ends = 0;
    return rest_ends;
  }
};

// `Task` is called with the number of a part. Which thread runs a part never changes its result.
template <class Task> class Team {
  enum State : int { Idle, Offered, Running, Dismissed };

  // What passes between the leader and one helper, on a cache line of its own.
  struct alignas(64) Desk {
    int state = Idle;
    Task task;

    void set(State next) { __atomic_store_n(&state, next, __ATOMIC_RELEASE); }
    bool take_offer(State next) {
      int offered = Offered;
      return __atomic_compare_exchange_n(&state, &offered, next, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    }
    int wait_while(State old) {
      constexpr int spins = 4096;  // about a tenth of a millisecond
      for (int spin = 0;; spin < spins ? ++spin, relax() : (void)loopfuse_yield()) {
        if (int now = __atomic_load_n(&state, __ATOMIC_ACQUIRE); now != old) return now;
      }
    }
    void serve(int part) {
      while (wait_while(Idle) != Dismissed) {
        if (take_offer(Running)) task(part), set(Idle);
      }
    }
  };

  Desk* desks;
  i64 time_alone = 0;  // that its work so far would have taken the leader
  explicit Team(Desk* desks) : desks(desks) {}

 public:
  // Calls `lead(team)` on this thread, with the others at hand. Returns the nanoseconds that they saved.
  template <class F> static i64 gather(const OpenMP& openmp, int threads, F lead) {
    Desk desks[threads];
    Team team(desks);
    const i64 start = nanoseconds();
    const u64 mode = float_mode();  // such as `torch.set_flush_denormal`'s
    auto member = [&] {
      if (const int thread = openmp.thread_number()) {
        const u64 own = float_mode();
        set_float_mode(mode), desks[thread].serve(thread), set_float_mode(own);
        return;
      }
      lead(team);
      for (int helper = 1; helper < threads; ++helper) desks[helper].set(Dismissed);
    };
    // All of them start, even if some will have no part: resizing the pool costs far more.
    auto start_region = [&] { openmp.start(member, threads); };
    loopfuse_nests_regions ? openmp.start(start_region, 1) : start_region();
    return team.time_alone - (nanoseconds() - start);
  }

  // Returns once each part is done.
  void share(const Task& task, int parts) {
    for (int part = 1; part < parts; ++part) desks[part].task = task, desks[part].set(Offered);
    const i64 start = nanoseconds();
    task(0);
    time_alone += (nanoseconds() - start) * parts;
    for (int part = 1; part < parts; ++part) {
      if (desks[part].take_offer(Idle)) task(part);
    }
    for (int part = 1; part < parts; ++part) desks[part].wait_while(Running);
  }
};

}  // namespace lf
