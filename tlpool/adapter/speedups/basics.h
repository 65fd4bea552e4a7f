// What the native speed-ups share. The standard library's containers would triple their compile time.

#pragma once

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

using Word = uint64_t;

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

template <class Item>
struct List {
  Item* items = nullptr;
  size_t size = 0, room = 0;

  Item* grow(size_t more) {
    if ((size += more) > room && !(items = (Item*)realloc(items, (room = 2 * size + 256) * sizeof(Item))))
      abort();
    return items + size - more;
  }
  uint32_t add(Item item) {
    *grow(1) = item;
    return size - 1;
  }
  Item& operator[](size_t at) { return items[at]; }
  Item* begin() { return items; }
  Item* end() { return items + size; }
  ~List() { free(items); }
};

// Visits each place where a loaded library keeps the address of a function, until a visit returns false.
template <class Visit>
bool each_reference(void* library, Visit visit) {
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
      if (!visit(name, (void**)(map->l_addr + relocations[at].r_offset))) return false;
    }
  }
  return true;
}

bool make_writable(void** place) {
  Word page = sysconf(_SC_PAGESIZE);
  return !mprotect((void*)(Word(place) & -page), page, PROT_READ | PROT_WRITE);
}

}  // namespace
