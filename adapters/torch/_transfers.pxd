from engine.training.adapter cimport Transfer


cdef Transfer start_dense(str name, list indices, list parameters, options, list owners)
