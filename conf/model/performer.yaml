pattern: [favor, local]
