"""What the values in masks mean: class tables, and the rules that decide."""
