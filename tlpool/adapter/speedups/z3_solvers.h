// What a context's calls have made, as far as that can be known without Z3, and the answers that follow from
// it.

#pragma once

#include "z3_terms.h"

namespace {

enum Call : uint8_t {
  kUnknown,
  kSetNumber,
  kBoolSort,
  kIntSort,
  kGetSort,
  kSortKind,
  kAstKind,
  kIsRe,
  kIsSeq,
  kNewVector,
  kVectorPush,
  kVectorResize,
  kVectorSize,
  kVectorGet,
  kNewSolver,
  kAssert,
  kPush,
  kPop,
  kAssertions,
  kCheckAssuming,
  kCalls
};
const char* const kCallNames[kCalls] = {"",
                                        "params_set_uint",
                                        "mk_bool_sort",
                                        "mk_int_sort",
                                        "get_sort",
                                        "get_sort_kind",
                                        "get_ast_kind",
                                        "is_re_sort",
                                        "is_seq_sort",
                                        "mk_ast_vector",
                                        "ast_vector_push",
                                        "ast_vector_resize",
                                        "ast_vector_size",
                                        "ast_vector_get",
                                        "mk_solver",
                                        "solver_assert",
                                        "solver_push",
                                        "solver_pop",
                                        "solver_get_assertions",
                                        "solver_check_assumptions"};  // after Z3_

class Solvers {
 public:
  Solvers() { objects.add({}); }
  ~Solvers() {
    for (Object& object : objects) delete object.list;
  }

  // Objects are numbered in the order in which they are made. `name` is the hash of the call.
  void follow(Op op, Call call, const Word* v, bool makes, Hash name) {
    Object made{};
    Stack* list = call >= kVectorPush && call != kNewSolver ? objects[v[0]].list : nullptr;
    switch (call) {
      case kBoolSort: made.sort = kBool; break;
      case kIntSort: made.sort = kInteger; break;
      case kGetSort: made.sort = terms[term(v[0])].sort; break;
      case kNewVector:
      case kNewSolver: made.list = new Stack; break;
      case kVectorPush:
      case kAssert:
        if (list) list->terms.add(term(v[1]));
        break;
      case kVectorResize:
        if (list) list->resize(uint32_t(v[1]));
        break;
      case kVectorGet:
        if (list && uint32_t(v[1]) < list->terms.size) made.term = list->terms[uint32_t(v[1])];
        break;
      case kPush:
        if (list) list->scopes.add(list->terms.size);
        break;
      case kPop:
        for (uint32_t count = v[1]; list && count && list->scopes.size; count--)
          list->resize(list->scopes[--list->scopes.size]);
        break;
      case kAssertions:
        if (!list) break;
        made.list = new Stack;
        for (TermId id : list->terms) made.list->terms.add(id);
        break;
      default:
        if (op) made.term = make_term(op, v, name);
    }
    if (makes) objects.add(made);
  }

  // Whether the answer to a call is known.
  bool answer(Call call, const Word* v, Word* value) {
    Object& object = objects[call ? v[0] : 0];
    Op op = terms[object.term].op;
    switch (call) {
      case kSortKind: return (*value = object.sort);
      case kIsRe:
      case kIsSeq: return *value = false, object.sort;
      case kAstKind: return *value = op < kInt || op > kUint64, op;  // Z3_APP_AST, or Z3_NUMERAL_AST
      case kVectorSize: return object.list && (*value = object.list->terms.size, true);
      default: return false;
    }
  }

  // Of a kCheckAssuming: whether values were found for the solver's assertions and the assumptions.
  bool is_satisfiable(const Word* v) {
    if (!objects[v[0]].list) return false;
    terms.begin_search();
    for (TermId id : objects[v[0]].list->terms) terms.require(id);
    for (uint32_t at = 0; at < uint32_t(v[1]); at++) terms.require(term(((const Word*)v[2])[at]));
    return terms.satisfy();
  }

 private:
  struct Stack {  // a vector, or a solver's assertions
    List<TermId> terms;
    List<uint32_t> scopes;

    void resize(size_t size) {
      while (terms.size < size) terms.add(0);
      terms.size = size;
    }
  };
  struct Object {
    TermId term;
    Sort sort;
    Stack* list;
  };
  List<Object> objects;
  Terms terms;

  TermId term(Word object) { return objects[object].term; }

  TermId make_term(Op op, const Word* v, Hash name) {
    switch (op) {
      case kConst: return terms.variable(name, objects[v[1]].sort);
      case kInt:
      case kInt64:
      case kUint64:
        if (objects[v[1]].sort != kInteger) return 0;
        return terms.numeral(op, op == kInt     ? Number(int32_t(v[0]))
                                 : op == kInt64 ? Number(int64_t(v[0]))
                                                : v[0]);
      case kAnd:
      case kOr:
      case kDistinct:
      case kAdd:
      case kSub:
      case kMul:
        if (uint32_t(v[0]) != 2) return 0;
        return terms.apply(op, term(((const Word*)v[1])[0]), term(((const Word*)v[1])[1]), 0, 0);
      case kNot:
      case kMinus:
      case kBitNot: return terms.apply(op, term(v[0]), 0, 0, 0);
      case kToBits: return terms.apply(op, term(v[1]), 0, 0, v[0]);
      case kFromBits: return terms.apply(op, term(v[0]), 0, 0, uint8_t(v[1]));
      case kIte: return terms.apply(op, term(v[0]), term(v[1]), term(v[2]), 0);
      default: return terms.apply(op, term(v[0]), term(v[1]), 0, 0);
    }
  }
};

}  // namespace
