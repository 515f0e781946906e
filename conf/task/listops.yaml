name: listops
