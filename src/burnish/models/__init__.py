"""Networks, their builders, and the key layouts of other libraries."""
