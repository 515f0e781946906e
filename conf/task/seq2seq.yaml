name: seq2seq
