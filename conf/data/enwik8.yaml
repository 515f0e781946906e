name: enwik8
url: https://mattmahoney.net/dc/enwik8.zip
checksum: sha256:2b49720ec4d78c3c9fabaee6e4179a5e997302b3a70029f30f2d582218c024a8
