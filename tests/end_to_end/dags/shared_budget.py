"""Two tasks under one budget, which covers the bound of only one at a time."""

from airflow.sdk import DAG

from airflow_provider_llm import LLMTableOperator

with DAG("shared_budget"):
    for region in ("north", "south"):
        LLMTableOperator(
            task_id=region,
            source=[{"text": f"{region} {number}"} for number in range(200)],
            prompt="{{ row.text }}",
            model="bedrock:us.amazon.nova-pro-v1:0",
            conn_id="{{ dag_run.conf.conn_id }}",
            options={"role_arn": "{{ dag_run.conf.role_arn }}", "staging_uri": "{{ dag_run.conf.staging_uri }}"},
            work_dir="{{ dag_run.conf.folder }}/work",
            destination=f"{{{{ dag_run.conf.folder }}}}/out/{region}",
            prices={"input": 0, "output": 10_000, "batch_output": 10_000},
            max_tokens=8,
            budget={"name": "support", "usd": "{{ dag_run.conf.usd }}", "per": "month"},
            poll_interval=1,
            deferrable=True,
        )
