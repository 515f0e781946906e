pattern: [lsh]
