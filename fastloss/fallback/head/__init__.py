"""Embeddings against class weights."""
