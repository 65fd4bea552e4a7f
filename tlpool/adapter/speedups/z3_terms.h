// Z3's terms without Z3: their sorts, and a search for values that satisfy a set of them.
//
// A term that is not understood has no value, so the search can fail to find values, but never finds wrong
// ones.

#pragma once

#include "basics.h"

namespace {

using Number = __int128;
using TermId = uint32_t;  // 0 is a term that is not understood
constexpr Number kLimit = Number(1) << 100;

enum Op : uint8_t {
  kOther,
  kConst,
  kInt,
  kInt64,
  kUint64,
  kNot,
  kAnd,
  kOr,
  kXor,
  kIte,
  kEq,
  kDistinct,
  kLe,
  kLt,
  kGe,
  kGt,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMod,
  kMinus,
  kToBits,
  kFromBits,
  kBitAnd,
  kBitOr,
  kBitXor,
  kBitNot,
  kShl,
  kAshr,
  kOps
};
const char* const kOpNames[kOps] = {"",     "const",       "int",    "int64",  "unsigned_int64",
                                    "not",  "and",         "or",     "xor",    "ite",
                                    "eq",   "distinct",    "le",     "lt",     "ge",
                                    "gt",   "add",         "sub",    "mul",    "div",
                                    "mod",  "unary_minus", "int2bv", "bv2int", "bvand",
                                    "bvor", "bvxor",       "bvnot",  "bvshl",  "bvashr"};  // after Z3_mk_

enum Sort : uint8_t { kNoSort, kBool = 1, kInteger = 2, kBits = 4 };  // as Z3_sort_kind has them

struct Term {
  Op op;
  Sort sort;
  uint8_t width;  // of bits
  bool has_value;
  TermId a, b, c;
  uint32_t trial, search;  // the last in which it was evaluated, and in which its range was set
  Number value, low, high;
};

struct Goal {
  TermId term;
  bool wanted;
};

class Terms {
 public:
  Terms() { all.add({}); }

  const Term& operator[](TermId id) { return all[id]; }

  TermId numeral(Op op, Number value) { return all.add({op, kInteger, 0, true, 0, 0, 0, 0, 0, value}); }

  // To Z3, equal names of one sort are one variable.
  TermId variable(Hash name, Sort sort) {
    if (sort != kBool && sort != kInteger) return 0;
    uint32_t& first = buckets[name.a % kBuckets];
    for (uint32_t at = first; at; at = names[at - 1].next) {
      if (names[at - 1].hash.a == name.a && names[at - 1].hash.b == name.b) return names[at - 1].term;
    }
    first = names.add({name, all.add({kConst, sort, 0, true}), first}) + 1;
    return names[first - 1].term;
  }

  // `detail` is the width for kToBits, and whether they are signed for kFromBits.
  TermId apply(Op op, TermId a, TermId b, TermId c, uint32_t detail) {
    Sort left = all[a].sort, right = all[b].sort, sort = kNoSort;
    uint32_t width = all[a].width;
    bool alike = left == right && width == all[b].width;
    switch (op) {
      case kNot:
        if (left == kBool) sort = kBool;
        break;
      case kAnd:
      case kOr:
      case kXor:
        if (alike && left == kBool) sort = kBool;
        break;
      case kEq:
      case kDistinct:
        if (alike && left) sort = kBool;
        break;
      case kLe:
      case kLt:
      case kGe:
      case kGt:
        if (alike && left == kInteger) sort = kBool;
        break;
      case kAdd:
      case kSub:
      case kMul:
      case kDiv:
      case kMod:
        if (alike && left == kInteger) sort = kInteger;
        break;
      case kMinus:
        if (left == kInteger) sort = kInteger;
        break;
      case kIte:
        if (left == kBool && right == all[c].sort && right != kBits) sort = right;
        break;
      case kToBits:
        if (left == kInteger && detail && detail <= 64) sort = kBits, width = detail;
        break;
      case kFromBits:
        if (left == kBits) sort = kInteger, c = detail;
        break;
      case kBitNot:
        if (left == kBits) sort = kBits;
        break;
      case kBitAnd:
      case kBitOr:
      case kBitXor:
      case kShl:
      case kAshr:
        if (alike && left == kBits) sort = kBits;
        break;
      default: break;
    }
    return sort ? all.add({op, sort, uint8_t(sort == kBits ? width : 0), false, a, b, c}) : 0;
  }

  void begin_search() { search++, goals.size = 0, is_hopeless = false; }

  // Most of what is asserted only bounds a variable, and costs the search nothing.
  void require(TermId id, bool wanted = true) {
    Term& term = all[id];
    if (term.op == kNot) return require(term.a, !wanted);
    if (term.op == (wanted ? kAnd : kOr)) return require(term.a, wanted), require(term.b, wanted);
    bool is_upper = (term.op == kLe || term.op == kLt) == wanted;
    int strict = (term.op == kLt || term.op == kGt) == wanted;
    bool compares = term.op >= kLe && term.op <= kGt;
    if (term.op == kConst) {
      bound(id, true, wanted, 0), bound(id, false, wanted, 0);
    } else if (compares && all[term.a].op == kConst && is_numeral(term.b)) {
      bound(term.a, is_upper, all[term.b].value, strict);
    } else if (compares && all[term.b].op == kConst && is_numeral(term.a)) {
      bound(term.b, !is_upper, all[term.a].value, strict);
    } else {
      is_hopeless |= !id;
      goals.add({id, wanted});
    }
  }

  // Whether values were found that meet every requirement. Each step works on one that is not met.
  bool satisfy() {
    for (size_t step = 0; step < kSteps + kStepsPerGoal * goals.size && !is_hopeless; step++) {
      trial++;
      Goal* unmet = goals.end();
      while (unmet != goals.begin() && is_met(unmet[-1])) unmet--;
      if (unmet == goals.begin()) return true;
      if (random() % 4 && assign(unmet[-1])) continue;
      trial++, variables.size = parts.size = 0;
      collect(unmet[-1].term);
      if (!variables.size) break;
      for (TermId id : variables) {
        if (step % 4 == 0 || random() % variables.size == 0 || random() % 4 == 0) vary(all[id]);
      }
    }
    return false;
  }

 private:
  static constexpr int kSteps = 1000, kStepsPerGoal = 20, kBuckets = 256;
  struct Name {
    Hash hash;
    TermId term;
    uint32_t next;
  };
  List<Term> all;
  List<Name> names;
  uint32_t buckets[kBuckets]{}, trial = 0, search = 0;
  List<Goal> goals;
  List<TermId> variables, parts;  // of the requirement that is being worked on
  bool is_hopeless = false;
  Word state = 0;

  Word random() { return fold(state += 0x9e3779b97f4a7c15, 0xd6e8feb86659fd93); }

  bool is_numeral(TermId id) { return all[id].op >= kInt && all[id].op <= kUint64; }

  bool is_met(Goal goal) { return evaluate(goal.term) && bool(all[goal.term].value) == goal.wanted; }

  void open_range(Term& term) {
    if (term.search == search) return;
    term.search = search, term.low = term.sort == kBool ? 0 : -kLimit,
    term.high = term.sort == kBool ? 1 : kLimit;
  }

  void bound(TermId id, bool is_upper, Number limit, int strict) {
    Term& term = all[id];
    open_range(term);
    if (is_upper && limit - strict < term.high) term.high = limit - strict;
    if (!is_upper && limit + strict > term.low) term.low = limit + strict;
    is_hopeless |= term.low > term.high;
    set(term, term.value);
  }

  void set(Term& term, Number value) {
    term.value = value < term.low ? term.low : value > term.high ? term.high : value;
  }

  void collect(TermId id) {
    Term& term = all[id];
    if (!id || term.trial == trial) return;
    term.trial = trial;
    parts.add(id);
    if (term.op == kConst) variables.add(id);
    collect(term.a), collect(term.b), collect(term.op == kIte ? term.c : 0);
  }

  // Where one side of a comparison is a variable, the other side says what it should be.
  bool assign(Goal goal) {
    Term& term = all[goal.term];
    bool is_left = random() % 2;
    if (term.op == kNot) return assign({term.a, !goal.wanted});
    if (term.op == kAnd || term.op == kOr) return assign({is_left ? term.a : term.b, goal.wanted});
    if (term.op < kEq || term.op > kGt) return false;
    if (all[is_left ? term.a : term.b].op != kConst) is_left = !is_left;
    TermId variable = is_left ? term.a : term.b, other = is_left ? term.b : term.a;
    if (all[variable].op != kConst || !evaluate(other)) return false;
    bool must_equal = term.op == (goal.wanted ? kEq : kDistinct);
    open_range(all[variable]);
    set(all[variable], all[other].value + (must_equal ? 0 : Number(random() % 3) - 1));
    return true;
  }

  void vary(Term& term) {
    open_range(term);
    Number span = term.high - term.low + 1, small = random() % (Word(2) << random() % 20);
    Term& part = all[parts[random() % parts.size]];
    switch (random() % 10) {
      case 0: return set(term, term.high - small % 3);
      case 1: return set(term, term.low + small % 3);
      case 2: return set(term, -small);
      case 3:
      case 4: return set(term, (part.has_value ? part.value : 0) + small % 3 - 1);
      case 5: return set(term, term.value + Number(random() % 9) - 4);
      case 6:
      case 7: return set(term, (term.low > 0 ? term.low : 0) + small % span);
      default: return set(term, term.low + random() % span);
    }
  }

  static Number signed_of(Number bits, int width) {
    return bits >> (width - 1) ? bits - (Number(1) << width) : bits;
  }

  // False where Z3 leaves the value open, as in a division by zero, or where it is too large.
  bool evaluate(TermId id) {
    Term& term = all[id];
    if (term.op <= kUint64 || term.trial == trial) return term.has_value;
    term.trial = trial, term.has_value = false;
    if (!evaluate(term.a)) return false;
    Number a = all[term.a].value, &value = term.value;
    TermId second = term.op == kIte && !a ? term.c : term.b;
    if (term.op == kAnd ? !a : term.op == kOr && a) return value = a, term.has_value = true;
    if (second && !evaluate(second)) return false;
    Number b = all[second].value;
    switch (term.op) {
      case kNot: value = !a; break;
      case kAnd:
      case kOr:
      case kIte: value = b; break;
      case kEq: value = a == b; break;
      case kXor:
      case kDistinct: value = a != b; break;
      case kLe: value = a <= b; break;
      case kLt: value = a < b; break;
      case kGe: value = a >= b; break;
      case kGt: value = a > b; break;
      case kAdd: value = a + b; break;
      case kSub: value = a - b; break;
      case kMinus: value = -a; break;
      case kMul:
        if (__builtin_mul_overflow(a, b, &value)) return false;
        break;
      case kDiv:
      case kMod: {
        if (!b) return false;
        Number quotient = a / b, rest = a - quotient * b;
        if (rest < 0) quotient -= b > 0 ? 1 : -1, rest += b > 0 ? b : -b;  // Z3's remainder is never negative
        value = term.op == kDiv ? quotient : rest;
        break;
      }
      case kToBits: value = a; break;
      case kFromBits: value = term.c ? signed_of(a, all[term.a].width) : a; break;
      case kBitAnd: value = a & b; break;
      case kBitOr: value = a | b; break;
      case kBitXor: value = a ^ b; break;
      case kBitNot: value = ~a; break;
      case kShl: value = b < term.width ? Word(a) << b : 0; break;
      case kAshr: value = signed_of(a, term.width) >> (b < term.width ? b : term.width); break;
      default: return false;
    }
    if (term.sort == kBits) value &= (Number(1) << term.width) - 1;
    return term.has_value = -kLimit <= value && value <= kLimit;
  }
};

}  // namespace
