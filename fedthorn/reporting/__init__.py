"""What a run or a comparison shows: sentences, tables and the HTML report."""
