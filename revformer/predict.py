"""python -m revformer.predict DIR --data PATH --output FILE; --help lists the flags."""

from revformer.cli.predict import main

if __name__ == "__main__":
    main()
