{"domains": {"a": "{v} = {n} + 1?", "b": "{v} = 1 + {n}?"}, "names": [{"v": "v"}], "values": [{"n": 2}], "gold": "n + 1", "tolerance": 0}
