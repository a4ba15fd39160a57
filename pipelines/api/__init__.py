"""The public functions, one for each command. `layertap.pipelines` exports them."""
