package org.apache.spark.spillbench

import scala.collection.mutable

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Checksums._
import org.apache.spark.spillbench.Json._
import org.apache.spark.spillbench.Queries.quoteColumn
import org.apache.spark.sql.{Column, DataFrame, Row, SparkSession}
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan
import org.apache.spark.sql.functions._
import org.apache.spark.sql.types.{StringType, StructType}

/**
 * Computes a step's row count and digest with an equivalent query that needs less memory and time.
 *
 * Nodes that only repartition or reorder rows are omitted, and lists are not materialized: a list
 * column is a struct of its length and content hash, which are the inputs of the digest. SQL text runs unchanged.
 */
class Answers(spark: SparkSession) extends Queries(spark, Map.empty) {
  private val AnsiKey = "spark.sql.ansi.enabled"
  private val checksumCache = mutable.Map.empty[LogicalPlan, Row]
  // The number of enclosing limit nodes. Below a limit, row order determines the output.
  private var limitDepth = 0
  // The input columns of the aggregate whose lists are being built.
  private var collectedSchema = new StructType()

  def computeChecksum(job: JsonNode): (Long, Long) = {
    val output = buildFrame(job.get("query"))
    // The query follows the scenario's ANSI mode, but the digest is a sum that may overflow.
    val ansiMode = spark.conf.get(AnsiKey)
    spark.conf.set(AnsiKey, false)
    val totals = buildTotals(output, job.get("digest"))
    val checksumRow =
      checksumCache.getOrElseUpdate(totals.queryExecution.optimizedPlan.canonicalized, totals.collect().head)
    spark.conf.set(AnsiKey, ansiMode)
    (checksumRow.getLong(0), checksumRow.getLong(1))
  }

  override def buildFrame(query: JsonNode): DataFrame = query.get("node").asText match {
    case "sql" => new Queries(spark, Map.empty).buildFrame(query)
    case "cached" => buildFrame(query.get("input"))
    case "repartition" | "coalesce" | "sort" if limitDepth == 0 => buildFrame(query.get("input"))
    case "aggregate" if query.at("/functions/0/1/function").asText.startsWith("collect") =>
      collectedSchema = buildFrame(query.get("input")).schema
      super.buildFrame(query)
    case "limit" =>
      limitDepth += 1
      try super.buildFrame(query)
      finally limitDepth -= 1
    case _ => super.buildFrame(query)
  }

  /** Avoids shuffled hash joins, whose hash tables may not fit in memory at a different partition count. */
  override protected def getJoinHint(strategy: String): String = if (strategy == "broadcast") strategy else "merge"

  override protected def buildAggregation(node: JsonNode): Column = {
    val name = node.at("/arguments/0/column")
    def itemType = collectedSchema(name.asText).dataType
    def hashItem(item: Column): Column = when(item.isNotNull, hashValue(item, itemType))
    node.get("function").asText match {
      case "collect_list" => buildListSummary(count(quoteColumn(name)), sumOrZero(hashItem(quoteColumn(name))))
      case "collect_set" =>
        // A string is replaced by its 64-bit hash, which takes less memory.
        val isString = itemType == StringType
        val items = collect_set(if (isString) hashElement(name) else quoteColumn(name))
        val hashSum =
          aggregate(items, lit(0L), (total, item) => total + (if (isString) maskLow32Bits(item) else hashItem(item)))
        buildListSummary(size(items).cast("long"), hashSum)
      case _ => super.buildAggregation(node)
    }
  }

  override protected def buildExpression(node: JsonNode): Column = parseVariant(node) match {
    // The elements of a slice are nondeterministic, so only its length enters the digest.
    case ("slice", arguments) =>
      val listSummary = quoteColumn(arguments.get("list"))
      val sliceLength = least(listSummary.getField("length"), lit(arguments.get("length").asLong))
      when(listSummary.isNotNull, buildListSummary(sliceLength, lit(0L)))
    case _ => super.buildExpression(node)
  }

  private def buildListSummary(length: Column, content: Column): Column =
    struct(length.as("length"), content.as("content"))

  private def hashElement(name: JsonNode): Column = when(quoteColumn(name).isNotNull, xxhash64(quoteColumn(name)))
}
