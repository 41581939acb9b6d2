"""A small computation as a worked example: each op forward, then each adjoint backward."""
