/* NVIDIA's wheels leave this header out too. It only checks the compiler's version for nvcc. */
