"""Ensembles: models wired together by their tensors."""
