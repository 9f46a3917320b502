"""Elementwise operators, pools, and operators that only move elements."""
