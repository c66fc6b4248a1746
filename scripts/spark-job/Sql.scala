package org.apache.spark.spillbench

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.{DataFrame, SparkSession}
import org.apache.spark.sql.catalyst.expressions.CallMethodViaReflection
import org.apache.spark.sql.catalyst.plans.logical._

/**
 * Gives the text of a `sql` node to Spark's parser.
 *
 * A scenario may be untrusted, so the text can only read the scenario's tables. The target of an insert is
 * never resolved: its rows go to a scratch directory.
 */
object Sql {
  /** The statement's query, and for an insert the names of its dynamic partition columns. */
  private case class Statement(query: LogicalPlan, partitionNames: Option[Seq[String]])

  /** Returns the rows that the statement selects or inserts. */
  def buildFrame(spark: SparkSession, node: JsonNode, buildView: JsonNode => DataFrame): DataFrame = {
    for (view <- getElements(node.get("views")))
      buildView(view.get(1)).createOrReplaceTempView(Queries.quoteName(view.get(0).asText))
    spark.conf.set("spark.sql.runSQLOnFiles", false)
    val plan = spark.sessionState.executePlan(parseStatement(spark, node).query).analyzed
    rejectSideEffects(plan)
    // `ofRows` belongs to a different class in Spark 3.5 and in Spark 4.
    val createFrame = spark.emptyDataFrame.getClass.getMethod("ofRows", spark.getClass, classOf[LogicalPlan])
    createFrame.invoke(null, spark, plan).asInstanceOf[DataFrame]
  }

  /** Writes `frame` as Parquet and returns true if `node` is an insert. */
  def writeIfInsert(spark: SparkSession, node: JsonNode, frame: DataFrame): Boolean = {
    val partitionNames = if (node.get("node").asText == "sql") parseStatement(spark, node).partitionNames else None
    for (names <- partitionNames) {
      val hasAllNames = names.forall(name => frame.columns.exists(_.equalsIgnoreCase(name)))
      val rows = if (hasAllNames) frame else frame.toDF(frame.columns.toSeq.dropRight(names.size) ++ names: _*)
      val directory = s"${spark.conf.get("spark.sql.warehouse.dir")}/spillbench-${java.util.UUID.randomUUID}"
      rows.write.partitionBy(names: _*).parquet(directory)
    }
    partitionNames.isDefined
  }

  private def parseStatement(spark: SparkSession, node: JsonNode): Statement = {
    val parser = spark.sessionState.sqlParser
    val text = node.get("text").asText
    var partitionNames = Option.empty[Seq[String]]
    val insertedQuery = parser.parsePlan(text).transformDown {
      case insert: InsertIntoStatement =>
        partitionNames = Some(insert.partitionSpec.toSeq.collect { case (name, None) => name })
        insert.query
      case create: CreateTableAsSelect =>
        partitionNames = Some(create.partitioning.flatMap(_.references).map(_.fieldNames.head))
        create.query
    }
    // `parseQuery` rejects every statement that is not a query.
    Statement(if (partitionNames.isDefined) insertedQuery else parser.parseQuery(text), partitionNames)
  }

  private def rejectSideEffects(plan: LogicalPlan): Unit = plan.collectWithSubqueries {
    case _: Command | _: InsertIntoDir => "a command"
    case _: ScriptTransformation => "TRANSFORM"
    case node if node.expressions.exists(_.exists(_.isInstanceOf[CallMethodViaReflection])) => "reflect()"
  }.foreach { construct =>
    throw new IllegalArgumentException(s"the query uses $construct, which a scenario may not run: remove it")
  }
}
