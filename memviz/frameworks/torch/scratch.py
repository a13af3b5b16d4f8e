def scratch_of(call):
    return ()
