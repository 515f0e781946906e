# FAVOR+ in every layer, as published.
pattern: [favor]
