name: text8
url: https://mattmahoney.net/dc/text8.zip
checksum: md5:3bea1919949baf155f99411df5fada7e
