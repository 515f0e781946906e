pattern: [favor]
