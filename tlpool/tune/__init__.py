"""Tuning: the pool builds each config, and GPUs measure them as they come.

search ─▶ a job per config ─▶ pool ─▶ pruned? saved? ─▶ any GPU: check, time ─▶ one GPU: the final ─▶ winner
   ▲ ask                                                                   │
   └────────────────────────────────── tell ───────────────────────────────┘
"""
