pattern: [lsh, local]
