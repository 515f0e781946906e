name: duplication
