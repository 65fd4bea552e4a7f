// Answers TVM's calls to Z3 without Z3, where the answer is sure to be the same. See z3_cache.py.
//
// A context starts as a journal, and its objects as numbers. When a call needs an answer, it may follow from
// the terms themselves. Otherwise the journal's hash is looked up in a table that all forks share, and then a
// counterexample is sought. Only if all that fails is a real context given every call in the journal, even
// those that were answered, since what Z3 can prove within its steps depends on what it has seen.

#include <signal.h>
#include <sys/syscall.h>

#include <utility>

#include "z3_solvers.h"

long real_contexts;  // how many this process has had to make

namespace {

using Native = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word);
constexpr int kMostFunctions = 128, kMostArguments = 7;
constexpr Word kSlots = 1 << 20, kProbes = 16, kLongestJournal = 1 << 25;

// The value is folded into the key, so a slot that two processes wrote at once matches nothing.
struct Slot {
  volatile Word a, b, value;
};
Slot* table;

bool recall(Hash key, Word* value) {
  for (Slot *slot = table + key.a % kSlots, *end = slot + kProbes; slot < end && slot->a; slot++) {
    *value = slot->value;
    if ((slot->a ^ *value) == key.a && slot->b - *value == key.b) return true;
  }
  return false;
}

void remember(Hash key, Word value) {
  Word known;
  if (recall(key, &known)) return;
  Slot *first = table + key.a % kSlots, *slot = first;
  while (slot < first + kProbes && slot->a) slot++;
  if (slot == first + kProbes) slot = first + key.b % kProbes;  // a full table forgets at random
  slot->a = key.a ^ value, slot->b = key.b + value, slot->value = value;
}

struct Function {
  Native native;
  char result;
  const char* arguments;
  int object_out, number_out;  // which argument is that, or -1
  bool counts_references;
  Op op;
  Call call;
};
Function functions[kMostFunctions];
Native make_config, delete_config, make_context, delete_context, error_code;

// Z3 catches SIGINT while it solves and gives up, and that answer would be remembered.
void hold_interrupts(sigset_t* before) {
  sigset_t held;
  sigemptyset(&held);
  sigaddset(&held, SIGINT);
  pthread_sigmask(SIG_BLOCK, &held, before);
}

struct Object {
  Word real;
  Hash term;  // of the calls that built it, whatever else the context has seen
  bool names_timeout;
};

struct Answer {
  Word value, output;
};

struct Context {
  static constexpr Word kMark = ~Word(0);
  Word mark = kMark;  // one that Z3 made before this library came starts with an address
  Word real = 0, error = 0;
  bool shares = true;
  Hash history{1, 2};
  List<Word> journal;  // the calls that the real context has yet to see
  List<Object> objects;
  Solvers solvers;

  Context() { *objects.grow(1) = {}; }  // number 0 is the null pointer

  // Adds a call to the journal, with copies of what it points at, and returns the hash of its term.
  Hash note(int index, const Word* values, Word made) {
    size_t start = journal.size;
    Hash term{3, Word(index)};
    *journal.grow(1) = index;
    *journal.grow(1) = made;
    auto object = [&](Word number) {
      *journal.grow(1) = number;
      // Answers would then depend on the clock. TVM sets the largest, which is none, in each copy of a
      // solver.
      if (objects[number].names_timeout &&
          (functions[index].call != kSetNumber || uint32_t(values[1]) != ~0u))
        shares = false;
      term.add(objects.items[number].term.a), term.add(objects.items[number].term.b);
    };
    for (const char* kind = functions[index].arguments; *kind; kind++, values++) {
      if (*kind == 'o') {
        object(*values);
      } else if (*kind == 'a') {
        for (uint32_t at = 0; at < uint32_t(values[-1]); at++) object(((Word*)*values)[at]);
      } else if (*kind == 's') {
        const char* text = (const char*)*values;
        size_t words = strlen(text) / sizeof(Word) + 1;
        Word* copy = journal.grow(words);
        strncpy((char*)copy, text, words * sizeof(Word));
        for (size_t at = 0; at < words; at++) term.add(copy[at]);
        if (!strcmp(text, "timeout")) objects[made].names_timeout = true;
      } else if (*kind != 'O' && *kind != 'L') {
        term.add(*journal.grow(1) = *kind == 'b'   ? uint8_t(*values)
                                    : *kind == 'i' ? uint32_t(*values)
                                                   : *values);
      }
    }
    for (size_t at = start; at < journal.size; at++) history.add(journal.items[at]);
    return term;
  }

  // Has the real context catch up, and returns what the last call gave. At its end only references count.
  Answer play(bool only_references = false) {
    if (!real) {
      real_contexts++;
      Word config = make_config(0, 0, 0, 0, 0, 0, 0, 0);
      real = make_context(config, 0, 0, 0, 0, 0, 0, 0);
      delete_config(config, 0, 0, 0, 0, 0, 0, 0);
    }
    Answer answer{};
    error = 0;
    for (Word *next = journal.items, *end = next + journal.size; next < end && !error;) {
      const Function& function = functions[*next++];
      Word made = *next++, v[kMostArguments]{}, *value = v;
      answer.output = 0;
      for (const char* kind = function.arguments; *kind; kind++, value++) {
        if (*kind == 'o') {
          *value = objects.items[*next++].real;
        } else if (*kind == 'a') {
          *value = Word(next);
          for (Word at = 0; at < value[-1]; at++, next++) *next = objects.items[*next].real;
        } else if (*kind == 's') {
          *value = Word(next);
          next += strlen((char*)next) / sizeof(Word) + 1;
        } else {
          *value = *kind == 'O'   ? Word(&objects.items[made].real)
                   : *kind == 'L' ? Word(&answer.output)
                                  : *next++;
        }
      }
      if (only_references && !(function.counts_references && v[0])) continue;
      sigset_t signals;
      if (function.result == 'h') hold_interrupts(&signals);
      answer.value = function.native(real, v[0], v[1], v[2], v[3], v[4], v[5], v[6]);
      if (function.result == 'h') pthread_sigmask(SIG_SETMASK, &signals, nullptr);
      if (function.result == 'o' || function.result == 'n') objects.items[made].real = answer.value;
      if (Word code = uint32_t(error_code(real, 0, 0, 0, 0, 0, 0, 0))) error = code, shares = false;
    }
    journal.size = 0;
    return answer;
  }
};

Word call(Context* context, Word a, Word b, Word c, Word d, Word e, Word f, Word g, int index) {
  const Word values[kMostArguments] = {a, b, c, d, e, f, g};
  const Function& function = functions[index];
  if (context->mark != Context::kMark) return function.native(Word(context), a, b, c, d, e, f, g);
  bool makes = function.result == 'o' || function.result == 'n' || function.object_out >= 0;
  Word made = makes ? context->objects.size : 0;
  if (makes) context->objects.add({});
  Hash term = context->note(index, values, made);
  context->solvers.follow(function.op, function.call, values, makes, term);
  if (makes) context->objects[made].term = function.result == 'o' ? term : context->history;
  if (function.object_out >= 0) *(Word*)values[function.object_out] = made;
  if (function.result == 'v' || function.result == 'o' || function.result == 'n') {
    if (!context->shares || context->journal.size > kLongestJournal) context->play();
    return made;
  }

  Hash key = function.result == 't' ? term : context->history, output_key = key;
  output_key.add(1);
  bool shared = function.result != 's', has_output = function.number_out >= 0;
  Answer answer;
  if (context->shares && context->solvers.answer(function.call, values, &answer.value)) return answer.value;
  if (!shared || !context->shares || !recall(key, &answer.value) ||
      (has_output && !recall(output_key, &answer.output))) {
    // TVM asks only whether it is unsatisfiable, so "satisfiable" also stands for "Z3 would give up".
    if (context->shares && function.call == kCheckAssuming && context->solvers.is_satisfiable(values))
      return 1;
    answer = context->play();
    if (shared && context->shares) {
      if (has_output) remember(output_key, answer.output);
      remember(key, answer.value = uint32_t(answer.value));
    }
  }
  if (has_output) *(Word*)values[function.number_out] = answer.output;
  return answer.value;
}

template <int index>
Word entrance(Context* context, Word a, Word b, Word c, Word d, Word e, Word f, Word g) {
  return call(context, a, b, c, d, e, f, g, index);  // arguments that the caller did not pass are not used
}

template <int... indices>
void* entrance_of(int index, std::integer_sequence<int, indices...>) {
  static void* const all[] = {(void*)entrance<indices>...};
  return all[index];
}

Context* newest;  // of the main thread, which is the one that forks

Context* open_context() {
  Context* context = new Context;
  if (syscall(SYS_gettid) == getpid()) __atomic_store_n(&newest, context, __ATOMIC_RELAXED);
  return context;
}

void close_context(Context* context) {
  if (context->mark != Context::kMark) return void(delete_context(Word(context), 0, 0, 0, 0, 0, 0, 0));
  if (context->real) {
    context->play(true);
    delete_context(context->real, 0, 0, 0, 0, 0, 0, 0);
  }
  Context* expected = context;
  __atomic_compare_exchange_n(&newest, &expected, nullptr, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  delete context;
}

Word last_error(Context* context) {
  return context->mark == Context::kMark ? context->error : error_code(Word(context), 0, 0, 0, 0, 0, 0, 0);
}

void no_config() {}

void* replacement(const char* name, const char* const* names, int count) {
  if (!strcmp(name, "Z3_mk_config") || !strcmp(name, "Z3_del_config")) return (void*)no_config;
  if (!strcmp(name, "Z3_mk_context_rc")) return (void*)open_context;
  if (!strcmp(name, "Z3_del_context")) return (void*)close_context;
  if (!strcmp(name, "Z3_get_error_code")) return (void*)last_error;
  for (int index = 0; index < count; index++) {
    if (!strcmp(name, names[index]))
      return entrance_of(index, std::make_integer_sequence<int, kMostFunctions>());
  }
  return nullptr;
}

int place_in(const char* text, char letter) {
  return strchr(text, letter) ? strchr(text, letter) - text : -1;
}

int place_in(const char* const* names, int count, const char* name) {
  while (--count && strcmp(names[count], name)) continue;
  return count;
}

}  // namespace

// Changes nothing, and returns false, unless every Z3 function that the library calls is described.
extern "C" bool install(void* library, const char* const* names, const char* const* signatures, int count) {
  if (count > kMostFunctions) return false;
  for (int index = 0; index < count; index++) {
    const char* signature = strdup(signatures[index]);
    functions[index] = {
        (Native)dlsym(library, names[index]),
        signature[0],
        signature + 2,
        place_in(signature + 2, 'O'),
        place_in(signature + 2, 'L'),
        bool(strstr(names[index], "c_ref")),
        Op(strncmp(names[index], "Z3_mk_", 6) ? 0 : place_in(kOpNames, kOps, names[index] + 6)),
        Call(place_in(kCallNames, kCalls, names[index] + 3))};
  }
  make_config = (Native)dlsym(library, "Z3_mk_config"),
  delete_config = (Native)dlsym(library, "Z3_del_config");
  make_context = (Native)dlsym(library, "Z3_mk_context_rc");
  delete_context = (Native)dlsym(library, "Z3_del_context");
  error_code = (Native)dlsym(library, "Z3_get_error_code");
  size_t size = (kSlots + kProbes) * sizeof(Slot);
  table = (Slot*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

  auto can_replace = [&](const char* name, void** place) {
    return strncmp(name, "Z3_", 3) || (replacement(name, names, count) && make_writable(place));
  };
  auto replace = [&](const char* name, void** place) {
    if (!strncmp(name, "Z3_", 3)) *place = replacement(name, names, count);
    return true;
  };
  return table != MAP_FAILED && each_reference(library, can_replace) && each_reference(library, replace);
}

// Before forking. Up to TileLang 0.1.13 a thread has one context for good, and each child would replay its
// past.
extern "C" void catch_up() {
  if (newest) newest->play();
}
