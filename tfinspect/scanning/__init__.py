"""`tfinspect.scan`: one pass over all the data that lists the bad samples and changes nothing."""
