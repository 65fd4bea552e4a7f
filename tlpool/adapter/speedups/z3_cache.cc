// Remembers Z3's answers, so that lowering does not prove the same thing twice. See z3_cache.py.
//
// TVM's calls to Z3 come here. A context starts as a journal, and its objects as numbers. When a call
// needs an answer, the journal's hash is looked up in a table that all forks share. Only if it is not
// there is a real context made, and given every call in the journal.

#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

long real_contexts;  // how many this process has had to make

namespace {

using Word = uint64_t;
using Native = Word (*)(Word, Word, Word, Word, Word, Word, Word, Word);
constexpr int kMostFunctions = 128, kMostArguments = 7;
constexpr Word kSlots = 1 << 20, kProbes = 16;

Word fold(Word word, Word factor) {
  __uint128_t product = __uint128_t(word ^ factor) * factor;
  return Word(product) ^ Word(product >> 64);
}

struct Hash {
  Word a, b;

  void add(Word word) {
    a += word;  // then Feistel rounds, which lose none of the 128 bits
    b ^= fold(a, 0x9e3779b97f4a7c15), a ^= fold(b, 0xd6e8feb86659fd93);
    b ^= fold(a, 0xbf58476d1ce4e5b9), a ^= fold(b, 0x94d049bb133111eb);
  }
};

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

template <class Item>
struct List {
  Item* items = nullptr;
  size_t size = 0, room = 0;

  Item* grow(size_t more) {
    if ((size += more) > room && !(items = (Item*)realloc(items, (room = 2 * size + 256) * sizeof(Item))))
      abort();
    return items + size - more;
  }
  ~List() { free(items); }
};

struct Function {
  Native native;
  char result;
  const char* arguments;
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
};

struct Answer {
  Word value, output;
};

struct Context {
  Word real = 0, error = 0;
  bool shares = true;
  Hash history{1, 2};
  List<Word> journal;  // the calls that the real context has yet to see
  List<Object> objects;

  Context() { *objects.grow(1) = {}; }  // number 0 is the null pointer

  // Adds a call to the journal, with copies of what it points at, and returns the hash of its term.
  Hash note(int index, const Word* values, Word made) {
    size_t start = journal.size;
    Hash term{3, Word(index)};
    *journal.grow(1) = index;
    *journal.grow(1) = made;
    auto object = [&](Word number) {
      *journal.grow(1) = number;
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
        shares &= strcmp(text, "timeout") != 0;  // answers would then depend on the clock
      } else if (*kind != 'O' && *kind != 'L') {
        term.add(*journal.grow(1) = *kind == 'b'   ? uint8_t(*values)
                                    : *kind == 'i' ? uint32_t(*values)
                                                   : *values);
      }
    }
    for (size_t at = start; at < journal.size; at++) history.add(journal.items[at]);
    return term;
  }

  // Has the real context catch up, and returns what the last call gave.
  Answer play() {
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
  const char *object_out = strchr(function.arguments, 'O'), *number_out = strchr(function.arguments, 'L');
  bool makes = function.result == 'o' || function.result == 'n' || object_out;
  Word made = makes ? context->objects.size : 0;
  context->objects.grow(makes);
  Hash term = context->note(index, values, made);
  if (makes) context->objects.items[made] = {0, function.result == 'o' ? term : context->history};
  if (object_out) *(Word*)values[object_out - function.arguments] = made;
  if (strchr("von", function.result)) {
    if (context->real) context->play();
    return made;
  }

  Hash key = function.result == 't' ? term : context->history, output_key = key;
  output_key.add(1);
  bool shared = function.result != 's';
  Answer answer;
  if (context->real || !shared || !context->shares || !recall(key, &answer.value) ||
      (number_out && !recall(output_key, &answer.output))) {
    answer = context->play();
    if (shared && context->shares) {
      if (number_out) remember(output_key, answer.output);
      remember(key, answer.value = uint32_t(answer.value));
    }
  }
  if (number_out) *(Word*)values[number_out - function.arguments] = answer.output;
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

Context* open_context() { return new Context; }

void close_context(Context* context) {
  if (context->real) delete_context(context->real, 0, 0, 0, 0, 0, 0, 0);
  delete context;
}

Word last_error(Context* context) { return context->error; }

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

// Visits the places where a loaded library keeps the addresses of the Z3 functions that it calls.
template <class Visit>
bool each_import(void* library, Visit visit) {
  link_map* map;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return false;
  Word tags[DT_NUM]{};
  for (const ElfW(Dyn)* entry = map->l_ld; entry->d_tag; entry++) {
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
  }
  const int lists[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
  for (auto& [start, size] : lists) {
    const ElfW(Rela)* relocations = (const ElfW(Rela)*)tags[start];
    for (size_t at = 0; at < tags[size] / sizeof *relocations; at++) {
      const ElfW(Sym) & symbol = ((const ElfW(Sym)*)tags[DT_SYMTAB])[ELF64_R_SYM(relocations[at].r_info)];
      const char* name = (const char*)tags[DT_STRTAB] + symbol.st_name;
      if (!strncmp(name, "Z3_", 3) && !visit(name, (void**)(map->l_addr + relocations[at].r_offset)))
        return false;
    }
  }
  return true;
}

}  // namespace

// Changes nothing, and returns false, unless every Z3 function that the library calls is described.
extern "C" bool install(void* library, const char* const* names, const char* const* signatures, int count) {
  if (count > kMostFunctions) return false;
  for (int index = 0; index < count; index++) {
    const char* signature = strdup(signatures[index]);
    functions[index] = {(Native)dlsym(library, names[index]), signature[0], signature + 2};
  }
  make_config = (Native)dlsym(library, "Z3_mk_config"),
  delete_config = (Native)dlsym(library, "Z3_del_config");
  make_context = (Native)dlsym(library, "Z3_mk_context_rc");
  delete_context = (Native)dlsym(library, "Z3_del_context");
  error_code = (Native)dlsym(library, "Z3_get_error_code");
  size_t size = (kSlots + kProbes) * sizeof(Slot);
  table = (Slot*)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

  Word page = sysconf(_SC_PAGESIZE);
  auto can_replace = [&](const char* name, void** place) {
    return replacement(name, names, count) &&
           !mprotect((void*)(Word(place) & -page), page, PROT_READ | PROT_WRITE);
  };
  auto replace = [&](const char* name, void** place) {
    return bool(*place = replacement(name, names, count));
  };
  return table != MAP_FAILED && each_import(library, can_replace) && each_import(library, replace);
}
