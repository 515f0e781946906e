pattern: [delta, local]
