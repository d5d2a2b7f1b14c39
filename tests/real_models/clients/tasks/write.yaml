task: write_capitals
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/capitals.jsonl}}
test_split: test
output_type: generate_until
description: "Q: What is the capital of Italy?\nA: Rome\n\n"
doc_to_text: "Q: What is the capital of {{country}}?\nA:"
doc_to_target: " {{choices[answer]}}"
generation_kwargs: {until: ["\n"]}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
