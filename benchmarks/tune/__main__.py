from benchmarks.tune import main

if __name__ == "__main__":
    main()
