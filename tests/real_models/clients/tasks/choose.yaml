task: choose_capitals
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "Q: What is the capital of {{country}}?\nA:"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
