"""The simulated GPU as libraries other than torch see it: their questions, kernels and collectives."""
