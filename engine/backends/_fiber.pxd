cdef extern from "engine/backends/fiber.hpp" namespace "engine" nogil:
    cppclass Fiber:
        void assign(int (*task)(void*) except -1 nogil, void* argument) except +
        bint busy()
        int resume() except -1
        void pause()
