"""The DAG of the `real-triggerer` benchmark."""

from airflow.sdk import DAG

from airflow_provider_llm import LLMTableOperator

with DAG("many_tasks"):
    LLMTableOperator.partial(
        task_id="ask",
        source=[{"text": f"ticket {number}"} for number in range(100)],
        model="bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
        conn_id="{{ dag_run.conf.conn_id }}",
        options={"role_arn": "{{ dag_run.conf.role_arn }}", "staging_uri": "{{ dag_run.conf.staging_uri }}"},
        destination="{{ dag_run.conf.folder }}/out/{{ ti.map_index }}",
        work_dir="{{ dag_run.conf.folder }}/work",
        poll_interval=5,
        deferrable=True,
    ).expand(prompt=[f"{number}: {{{{ row.text }}}}" for number in range(200)])
