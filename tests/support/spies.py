def record_calls(monkeypatch, target, name, summarize):
    """Wrap the function `target.name` for the duration of a test.

    Return a list to which each call appends `summarize(result, *arguments)`.
    """
    records = []
    function = getattr(target, name)

    def call_and_record(*arguments, **options):
        result = function(*arguments, **options)
        records.append(summarize(result, *arguments))
        return result

    monkeypatch.setattr(target, name, call_and_record)
    return records
