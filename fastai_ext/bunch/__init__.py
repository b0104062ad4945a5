"""Collates, batch transforms and DataBunch builders."""
