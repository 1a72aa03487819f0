# For an older Airflow, see the versions in docs/installation.md.
FROM apache/airflow:3.4.1-python3.11

COPY --chown=airflow:root pyproject.toml README.md LICENSE /tmp/provider/
COPY --chown=airflow:root airflow_provider_llm /tmp/provider/airflow_provider_llm
COPY --chown=airflow:root dags_examples /tmp/provider/dags_examples
# Naming Airflow's version keeps pip from replacing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/provider[aws,openai,oci,documents,testing]"

COPY --chown=airflow:root dags_examples /opt/airflow/dags
# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir /opt/airflow/connections
