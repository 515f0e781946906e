# Reversible, with full attention.
pattern: [full]
