// Remembers what TileLang works out from a layout, which never changes. See layout_cache.py.
//
// Layout inference inverts the same few layouts hundreds of times, each time with fresh analyzers.

#include "basics.h"

long remembered_layouts;  // how often this process was spared the work

namespace {

// As much of tvm-ffi's stable ABI as is needed here. Its own headers take seconds to compile.
struct Object {  // TVMFFIObject
  Word count;    // of strong references in the lower half, and of weak ones in the upper
  int32_t type, padding;
  void (*deleter)(void*, int);
};

struct Any {  // TVMFFIAny, which here holds no reference
  Any(Object* given) : type(given->type), object(given) {}
  int32_t type, padding = 0;
  Object* object;
};

struct Reference {  // an ObjectRef on its way to a caller
  Reference(Object* given) : object(given) {}
  Reference(const Reference& other) : object(other.object) {}
  Object* object;
};

Object* held(Object* object) {
  if (object) __atomic_fetch_add(&object->count, 1, __ATOMIC_RELAXED);
  return object;
}

// What the methods return. The constructors have it returned as TileLang's own types are, through memory.
struct Pair {  // a layout, and the level of its checks
  Pair(Object* object, int checks) : value(object), level(checks) {}
  Reference value;
  int level;
};

struct Single {
  Single(Object* object, int) : value(object) {}
  Reference value;
  static constexpr int level = 0;
};

struct Layout {
  void* virtual_methods;
  Object object;
};

template <class Returned>
using Method = Returned (*)(Layout* self, bool flag);

struct Key {
  void* method;
  Word hash;
  bool flag;
};

struct Known {
  Key key;
  Object *layout, *value;  // held for good, so that neither is freed or changed in place
  int level;
  uint32_t next;
};

constexpr size_t kBuckets = 1 << 12, kMostKnown = 1 << 16;
List<Known> known;
uint32_t buckets[kBuckets];
thread_local bool is_on;  // in the one thread that lowers
Word (*structural_hash)(const Any&, bool, bool);
bool (*structural_equal)(const Any&, const Any&, bool, bool);
int (*call_function)(void* function, const Any* arguments, int count, void* result);
void* arithmetic_check;

// Whether equal structure means equal meaning for this layout. See layout_cache.py.
bool is_arithmetic(Object* layout) {
  Any argument(layout);
  Word answer[2]{};  // an Any that holds a bool
  return !call_function(arithmetic_check, &argument, 1, answer) && answer[1];
}

Known* find(Key key, Object* layout, bool by_structure) {
  for (uint32_t at = buckets[key.hash % kBuckets]; at; at = known[at - 1].next) {
    Known& each = known[at - 1];
    if (each.key.method == key.method && each.key.hash == key.hash && each.key.flag == key.flag &&
        (each.layout == layout || (by_structure && structural_equal(each.layout, layout, false, false))))
      return remembered_layouts++, &each;
  }
  return nullptr;
}

void keep(Key key, Object* layout, Object* value, int level) {
  if (known.size == kMostKnown || !layout->count) return;  // one with no references is on the stack
  uint32_t& first = buckets[key.hash % kBuckets];
  first = known.add({key, held(layout), held(value), level, first}) + 1;
}

// An inverse has variables of its own, and of an injectivity check only the errors are read. So those serve
// every layout of the same arithmetic. The others may name the layout's variables, and serve only that
// object.
template <int index, class Returned, bool takes_flag, bool by_structure>
struct Remembered {
  static inline Method<Returned> stock;

  static Returned call(Layout* self, bool flag) {
    if (!is_on) return stock(self, flag);
    Object* layout = &self->object;
    Key by_address{(void*)stock, fold(Word(layout), 0x9e3779b97f4a7c15), takes_flag && flag},
        by_hash = by_address;
    if (Known* found = find(by_address, layout, false)) return {held(found->value), found->level};
    Known* found = nullptr;
    if (by_structure)
      by_hash.hash = structural_hash(layout, false, false), found = find(by_hash, layout, true);
    Returned result = found ? Returned{held(found->value), found->level} : stock(self, flag);
    if (by_structure && !found && is_arithmetic(layout))
      keep(by_hash, layout, result.value.object, result.level);
    keep(by_address, layout, result.value.object, result.level);
    return result;
  }
};

template <class Hook>
void hook(void* library, const char* symbol) {
  if (!(Hook::stock = (decltype(Hook::stock))dlsym(library, symbol))) return;
  each_reference(library, [&](const char* name, void** place) {
    if (!strcmp(name, symbol) && make_writable(place)) *place = (void*)Hook::call;
    return true;
  });
}

}  // namespace

extern "C" void install_layout_cache(void* library, void* check) {
  arithmetic_check = check;
  call_function = (decltype(call_function))dlsym(library, "TVMFFIFunctionCall");
  structural_hash =
      (decltype(structural_hash))dlsym(library, "_ZN3tvm3ffi14StructuralHash4HashERKNS0_3AnyEbb");
  structural_equal =
      (decltype(structural_equal))dlsym(library, "_ZN3tvm3ffi15StructuralEqual5EqualERKNS0_3AnyES4_bb");
  if (!structural_hash || !structural_equal || !call_function) return;
  hook<Remembered<0, Pair, true, true>>(library, "_ZNK3tvm2tl12FragmentNode16InverseWithLevelEb");
  hook<Remembered<1, Single, true, true>>(library, "_ZNK3tvm2tl12FragmentNode15DetectInjectiveEb");
  hook<Remembered<2, Single, true, true>>(library, "_ZNK3tvm2tl10LayoutNode15DetectInjectiveEb");
  hook<Remembered<3, Single, false, false>>(library, "_ZNK3tvm2tl10LayoutNode11OutputShapeEv");
  hook<Remembered<4, Single, false, false>>(library, "_ZNK3tvm2tl12FragmentNode12ThreadExtentEv");
}

extern "C" void start_layout_cache() { is_on = true; }
