name: lm
