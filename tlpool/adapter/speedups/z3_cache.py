"""Sparing Z3 the questions whose answers are known, or can be found without it.

Over a third of stock's lowering is Z3. TileLang gives each analyzer a context of its own and limits it by
steps and not by time, so an answer depends on nothing but the calls that its context has seen. Many
analyzers make the very same calls, and `z3_cache.cc` answers those from a table that a worker's children
share. Most other claims are false, and a counterexample settles those in microseconds.
"""

import ctypes
import os

# Z3's functions, as "result arguments". Each also takes a context first.
#   Results: v nothing, o a term or sort, n another object, s text,
#            t an answer about a term alone, h an answer that depends on the context's history.
#   Arguments: o an object, a an array of them after its length, s text, b i l a bool, an int, a long,
#              O L where to put an object, a long.
_SIGNATURES = {
    "v i": "set_ast_print_mode",
    "v l": "set_error_handler",
    "v o": """inc_ref dec_ref ast_vector_inc_ref ast_vector_dec_ref model_inc_ref model_dec_ref
        params_inc_ref params_dec_ref solver_inc_ref solver_dec_ref stats_inc_ref stats_dec_ref
        solver_push""",
    "v oi": "ast_vector_resize solver_pop",
    "v oo": "ast_vector_push solver_assert solver_set_params",
    "v oob": "params_set_bool",
    "v ooi": "params_set_uint",
    "o ": "mk_bool_sort mk_int_sort mk_true mk_fpa_rna mk_fpa_rne mk_fpa_rtn mk_fpa_rtp mk_fpa_rtz",
    "o s": "mk_string_symbol",
    "o o": "get_sort get_decl_name mk_not mk_unary_minus mk_bvneg mk_bvnot mk_fpa_neg",
    "o ob": "mk_bv2int",
    "o io": "mk_int mk_int2bv",
    "o lo": "mk_int64 mk_unsigned_int64",
    "o oo": """mk_const mk_eq mk_xor mk_div mk_mod mk_ge mk_gt mk_le mk_lt mk_concat mk_bvadd mk_bvand
        mk_bvashr mk_bvmul mk_bvor mk_bvsdiv mk_bvsge mk_bvsgt mk_bvshl mk_bvsle mk_bvslt mk_bvsmod
        mk_bvsub mk_bvxor mk_fpa_geq mk_fpa_gt mk_fpa_leq mk_fpa_lt""",
    "o ooo": "mk_ite mk_fpa_add mk_fpa_div mk_fpa_mul mk_fpa_sub",
    "o ia": "mk_add mk_sub mk_mul mk_and mk_or mk_distinct mk_re_concat mk_re_union mk_seq_concat",
    "n ": "mk_ast_vector mk_params mk_solver",
    "n o": "solver_get_assertions solver_get_model solver_get_statistics",
    "n oi": "ast_vector_get model_get_const_decl model_get_func_decl",
    "n oo": "model_get_const_interp",
    "s i": "get_error_msg",
    "s o": "ast_to_string get_symbol_string stats_to_string",
    "s ssssiao": "benchmark_to_smtlib_string",
    "t o": "get_ast_kind get_sort_kind is_re_sort is_seq_sort",
    "h o": "ast_vector_size model_get_num_consts model_get_num_funcs solver_check",
    "h oia": "solver_check_assumptions",
    "h oL": "get_numeral_int64",
    "h oobO": "model_eval",
}


_library: ctypes.CDLL | None = None


def install(library: ctypes.CDLL) -> None:
    global _library
    _library = library
    tvm = ctypes.CDLL("libtvm_compiler.so", os.RTLD_NOLOAD)
    described = {f"Z3_{name}": form for form, names in _SIGNATURES.items() for name in names.split()}
    names, forms = (
        (ctypes.c_char_p * len(described))(*(text.encode() for text in texts))
        for texts in (described.keys(), described.values())
    )
    library.install(ctypes.c_void_p(tvm._handle), names, forms, len(described))


def catch_up() -> None:
    """Before forking: give Z3 the calls that were put off, or each child would have to."""
    if _library:
        _library.catch_up()
