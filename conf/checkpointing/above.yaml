mode: above
