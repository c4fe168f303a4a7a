// Runs a launch's kernels in one call from Python. compiler/cpp/plan.py writes the table it reads.
#pragma once
#include "arena.h"
#include "team.h"
#include "threads.h"

// These few declarations are CPython's stable ABI.
extern "C" {
struct PyObject;
extern PyObject _Py_NoneStruct, *PyExc_IndexError, *PyExc_MemoryError, *PyExc_RuntimeError;
i64 PyLong_AsLongLong(PyObject*);
f64 PyFloat_AsDouble(PyObject*);
char* PyBytes_AsString(PyObject*);
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject*, const char*);
void PyErr_SetRaisedException(PyObject*);
void Py_IncRef(PyObject*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace lf {

inline void* (*data_pointer)(PyObject*);
inline OpenMP openmp;
inline thread_local void (*observer)(int round);  // a profiler's, told as each round starts

// An operand is a source plus an offset. The sources are zero, the arena, then the call's arguments.
struct Operand { i64 source, offset; };

// How a step uses threads. One that `DividesItself` gets its part and the number of parts as its range.
enum Threading : i64 { ByAxes, DividesItself, StartsItsOwn };

struct Step {
  Kernel kernel;
  i64 work, rank;
  Threading threading;
  i64 operand_count;

  const Extent* axes() const { return (const Extent*)(this + 1); }
  const Operand* operands() const { return (const Operand*)(axes() + rank); }
  const Step* next() const { return (const Step*)(operands() + operand_count); }
  int parts(int threads) const {
    return rank || threading == DividesItself ? most<i64>(least<i64>(threads, work / work_per_thread), 1) : 1;
  }

  void run(const Word* sources, int parts, int part, Fault& fault) const {
    Range box[rank + 1];
    if (threading == DividesItself) box[0] = {part, parts};
    else if (!share(axes(), rank, parts, part, box)) return;
    Word words[operand_count];
    for (int at = 0; at < operand_count; ++at) {
      words[at].integer = sources[operands()[at].source].integer + operands()[at].offset;
    }
    kernel(words, box, fault);
  }
};

// Steps that are independent of each other, so that threads start and meet once for them all.
struct Round {
  i64 count;
  const Step* first() const { return (const Step*)(this + 1); }
};

// A round in one call, as `parts` shares of work.
struct Shares {
  const Round *round, *next;
  const Word* sources;
  Fault* fault;
  i64 work, lone_work;  // of all steps, and of those that are too small to divide
  int parts;

  static Shares of(const Round* round, const Word* sources, int threads, Fault& fault) {
    Shares shares{round, nullptr, sources, &fault, 0, 0, 1};
    const Step* step = round->first();
    for (int at = 0; at < round->count; ++at, step = step->next()) {
      if (step->parts(threads) > 1) shares.parts = most(shares.parts, step->parts(threads));
      else shares.lone_work += step->work + 1;
      shares.work += step->work;
    }
    if (round->count > 1 && shares.lone_work >= 2 * work_per_thread) shares.parts = threads;
    shares.next = (const Round*)step;
    return shares;
  }

  void operator()(int part) const {
    i64 before = 0;
    for (const Step* step = round->first(); step != (const Step*)next; step = step->next()) {
      if (const int own = step->parts(parts); own > 1) {
        if (part < own) step->run(sources, own, part, *fault);
      } else {
        if (parts == 1 || (before + step->work / 2) * parts / lone_work == part) step->run(sources, 1, 0, *fault);
        before += step->work + 1;
      }
    }
  }
};

inline void run_rounds(const Round* round, i64 count, const Word* sources, int threads, Fault& fault) {
  constexpr i64 millisecond = 500 * work_per_thread;
  static thread_local Ledger ledger;
  const auto observe = observer;
  threads = openmp.parallel ? threads : 1;
  for (i64 done = 0; done < count && !fault.exception;) {
    if (done && is_signal_check_due(fault) && (check_signals(fault), fault.exception)) return;
    if (observe) observe(done);
    Shares shares = Shares::of(round, sources, threads, fault);
    if (shares.parts == 1 || (shares.work < 10 * millisecond && ledger.advises_rest())) {
      for (int part = 0; part < shares.parts; ++part) shares(part);
      round = shares.next, ++done;
      continue;
    }
    ledger.add(Team<Shares>::gather(openmp, threads, [&](Team<Shares>& team) {
      do {
        team.share(shares, shares.parts), round = shares.next;
        if (++done == count || fault.exception || observe || round->first()->threading == StartsItsOwn) return;
        if (is_signal_check_due(fault)) return;
        shares = Shares::of(round, sources, threads, fault);
      } while (shares.parts > 1 || shares.work < millisecond);  // helpers spin while they are kept
    }));
  }
}

// After its header, a plan has one word for each argument: one of these, or else the bytes of a
// fresh tensor. The rounds follow.
enum Argument : i64 { Integer = -1, Real = -2, NonEmptyTensor = -3 };
struct Plan { i64 arena_bytes, round_count; };

}  // namespace lf

// Takes a plan, the number of threads, then the launch's tensors and params.
LF_EXPORT PyObject* loopfuse_run(PyObject*, PyObject* const* args, i64 count) {
  auto plan = (const lf::Plan*)PyBytes_AsString(args[0]);
  int threads = PyLong_AsLongLong(args[1]);
  auto kinds = (const i64*)(plan + 1);
  lf::Word sources[count];
  for (int at = 2; at < count; ++at) {
    if (kinds[at - 2] == lf::Integer) sources[at].integer = PyLong_AsLongLong(args[at]);
    else if (kinds[at - 2] == lf::Real) sources[at].real = PyFloat_AsDouble(args[at]);
    else lf::prefer_huge_pages(sources[at].pointer = lf::data_pointer(args[at]), kinds[at - 2]);
    if (kinds[at - 2] == lf::NonEmptyTensor && !sources[at].pointer) {
      PyErr_SetString(PyExc_RuntimeError, "a tensor has elements, but its storage has no memory");
    }
  }
  if (PyErr_Occurred()) return nullptr;

  lf::Fault fault;
  void* thread = PyEval_SaveThread();
  {
    lf::Arena arena(plan->arena_bytes);
    sources[0].integer = 0, sources[1].pointer = arena.start();
    if (plan->arena_bytes && !arena.start()) fault.raise(lf::MemoryError, "no memory for a graph's temporaries");
    lf::run_rounds((const lf::Round*)(kinds + count - 2), plan->round_count, sources, threads, fault);
  }
  PyEval_RestoreThread(thread);
  PyObject* exceptions[] = {nullptr, PyExc_IndexError, PyExc_MemoryError, PyExc_RuntimeError};
  if (fault.exception == lf::Interrupt) return PyErr_SetRaisedException((PyObject*)loopfuse_interrupt), nullptr;
  if (fault.exception) return PyErr_SetString(exceptions[fault.exception], fault.message), nullptr;
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

LF_EXPORT void loopfuse_connect(void* (*data_pointer)(PyObject*), const lf::OpenMP* openmp) {
  lf::data_pointer = data_pointer;
  lf::openmp = *openmp;
}

LF_EXPORT void loopfuse_observe(void (*observer)(int)) { lf::observer = observer; }
LF_EXPORT void loopfuse_release() { lf::Arena::release(); }
